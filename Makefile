# The everyday commands. Each installs what it needs. CMake alone builds the C++ without Python.
PYTHON ?= python3
CLANG_FORMAT ?= clang-format-22
CLANG_TIDY ?= clang-tidy-22
FUZZ_SECONDS ?= 600
TORCH_VERSIONS ?= 2.9.1 2.14.1
RELEASED ?= e793038
JOBS ?= $(shell nproc)

BUILD := build/release
VENV := $(CURDIR)/.venv
WITH_PYTHON := --log-level=WARNING -DSHARDKEEP_PYTHON=ON -DPython_EXECUTABLE=$(VENV)/bin/python
export PATH := $(VENV)/bin:$(CURDIR)/.tools/bin:$(PATH)
FILES = git ls-files --cached --others --exclude-standard

.PHONY: build build-all configure packages demo test soak bench lint lint-tools format asan tsan
.PHONY: clean browser seaweedfs fuzz image-test wheel wheel-test test-versions test-released

build: configure
	cmake --build --preset release -j $(JOBS) --target shardkeep-server shardkeep_cli _core
	ln -sf $(CURDIR)/$(BUILD)/bin/shardkeep-server $(CURDIR)/$(BUILD)/bin/shardkeep $(VENV)/bin/

# With the tests and the benchmarks.
build-all: build
	cmake --build --preset release -j $(JOBS)

configure: $(VENV)/installed
	cmake --preset release $(WITH_PYTHON) >/dev/null

packages:
	@scripts/install-packages build python

$(VENV)/installed: pyproject.toml | packages
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q 'pip>=25.1'
	$(VENV)/bin/pip install -q --group dev
	echo $(CURDIR)/client/python > "$$($(VENV)/bin/python -c \
	  'import sysconfig; print(sysconfig.get_path("purelib"))')/shardkeep.pth"
	touch $@

$(VENV)/frameworks: $(VENV)/installed
	$(VENV)/bin/pip install -q --group frameworks
	touch $@

demo: build
	$(VENV)/bin/python examples/demo.py

# Without it, the tests of the object store skip and say why.
seaweedfs:
	@if command -v micromamba >/dev/null || command -v conda >/dev/null; then \
	  scripts/install-tool weed seaweedfs; fi

browser:
	@scripts/install-packages test

test: build-all $(VENV)/frameworks seaweedfs browser
	ctest --preset release -j $(JOBS)
	$(VENV)/bin/python -m pytest -rfEs

soak: build-all $(VENV)/frameworks seaweedfs browser
	SHARDKEEP_SOAK=1 ctest --preset release --timeout 7200
	$(VENV)/bin/python -m pytest -m slow -rP \
	  --ignore=tests/python/server/test_released.py \
	  $(addprefix --ignore=tests/python/deploy/test_,api_server.py image.py wheel.py)

# The oldest and the newest PyTorch that is supported. Each takes several GB.
test-versions: build
	for version in $(TORCH_VERSIONS); do scripts/test-with-torch $$version || exit; done

# The last release's client, server and stores against this one's.
test-released: build seaweedfs
	scripts/build-release $(RELEASED) build/released $(VENV)/bin/python
	$(VENV)/bin/python -m pytest -m slow tests/python/server/test_released.py

# The compiler has the name and the flags that `build` gives it, so ccache has the objects.
wheel: $(VENV)/installed
	$(VENV)/bin/pip install -q --group wheel
	rm -rf build/unrepaired dist
	CXX=$${CXX:-c++} $(VENV)/bin/pip wheel -q --no-deps --no-build-isolation \
	  -C cmake.define.SHARDKEEP_WERROR=ON -w build/unrepaired .
	$(VENV)/bin/auditwheel repair --strip -w dist build/unrepaired/*.whl

wheel-test: build wheel
	$(VENV)/bin/python -m pytest -m slow tests/python/deploy/test_wheel.py

image-test: build
	@scripts/install-packages image-test
	$(VENV)/bin/python -m pytest -m slow tests/python/deploy/test_image.py

deploy-test: build
	$(VENV)/bin/python -m pytest -m slow tests/python/deploy/test_api_server.py

bench: build-all seaweedfs
	$(VENV)/bin/pip install -q --group bench
	$(VENV)/bin/python -m bench

asan tsan: packages
	cmake --preset $@
	cmake --build --preset $@ -j $(JOBS)
	ctest --preset $@

fuzz: build
	@scripts/install-packages fuzz
	$(VENV)/bin/pip install -q atheris
	cmake --preset fuzz
	cmake --build build/fuzz --target fuzzer -j $(JOBS)
	scripts/fuzz $(FUZZ_SECONDS) $(JOBS)

lint-tools:
	@scripts/install-packages lint
	@scripts/install-tool buf buf

lint: build lint-tools $(VENV)/frameworks
	$(FILES) '*.cc' '*.h' | xargs $(CLANG_FORMAT) --dry-run --Werror
	ruff check .
	ruff format --check .
	mypy
	buf lint proto
	buf format --diff --exit-code proto
	buf breaking proto --against proto/released.binpb
	cmake --preset tidy $(WITH_PYTHON) >/dev/null
	cmake --build build/tidy -j $(JOBS) --target shardkeep_proto
	scripts/tidy $(CLANG_TIDY) build/tidy $(JOBS)

format: $(VENV)/installed lint-tools
	$(FILES) '*.cc' '*.h' | xargs $(CLANG_FORMAT) -i
	ruff check --quiet --fix-only .
	ruff format --quiet .
	buf format --write proto

clean:
	rm -rf build dist client/python/shardkeep/*.so
