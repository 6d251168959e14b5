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
.PHONY: clean browser seaweedfs fuzz image-test wheel wheels wheel-test gpu-kit
.PHONY: ceph-test slurm-test test-debian-13 test-versions test-released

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

soak: build-all $(VENV)/frameworks seaweedfs browser ceph-test
	SHARDKEEP_SOAK=1 ctest --preset release --timeout 7200
	$(VENV)/bin/python -m pytest -m slow -rP \
	  --ignore=tests/python/server/test_released.py \
	  $(addprefix --ignore=tests/python/deploy/test_,api_server.py image.py slurm.py wheel.py)

ceph-test: build-all
	@scripts/install-packages ceph-test
	$(VENV)/bin/python -m pytest --ceph -m '' -rP tests/python/cluster/test_bucket.py \
	  tests/python/cluster/test_fencing.py tests/python/server/test_check.py \
	  tests/python/server/test_kills.py::test_kills_and_lost_disks_lose_nothing_of_a_bucket

slurm-test: build
	@scripts/install-packages slurm-test
	$(VENV)/bin/python -m pytest -m slow tests/python/deploy/test_slurm.py

# The oldest and the newest PyTorch that is supported. Each takes several GB.
test-versions: build
	for version in $(TORCH_VERSIONS); do scripts/test-with-torch $$version || exit; done

# The last release's client, server and stores against this one's.
test-released: build seaweedfs
	scripts/build-release $(RELEASED) build/released $(VENV)/bin/python
	$(VENV)/bin/python -m pytest -m slow tests/python/server/test_released.py

wheel: $(VENV)/installed
	rm -rf dist
	scripts/build-wheel $(VENV)/bin/python dist

# One on the PATH may be a shim of pyenv's that runs nothing, or may lack pip.
.tools/bin/python%:
	ONLY_OURS=1 scripts/install-tool python$* python=$* pip

# The wheel of 3.12 fits every later Python too.
wheels: $(VENV)/installed $(addprefix .tools/bin/python,3.10 3.11 3.12)
	rm -rf dist
	for python in $(filter .tools/%,$^); do scripts/build-wheel $$python dist || exit; done

wheel-test: build wheels
	$(VENV)/bin/python -m pytest -m slow tests/python/deploy/test_wheel.py

gpu-kit: $(VENV)/installed .tools/bin/python3.12
	scripts/build-gpu-kit .tools/bin/python3.12 build/gpu-kit

# As root. It builds and tests in a Debian 13 of its own, under build/.
test-debian-13:
	@scripts/install-packages debian-13
	scripts/test-on-debian trixie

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
