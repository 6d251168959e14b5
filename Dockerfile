# The server and the shardkeep command, with no Python. docs/deploy.md says how to run it.
# BASE is Debian 12 or later, or Ubuntu 24.04 or later.
ARG BASE=docker.io/library/debian:12-slim

FROM ${BASE} AS build
WORKDIR /src
COPY scripts/install-packages scripts/packages scripts/
RUN scripts/install-packages build image-build
COPY . .
ARG CMAKE_FLAGS=""
ARG JOBS=""
RUN cmake -B build/release -G Ninja -DCMAKE_INSTALL_PREFIX=/install ${CMAKE_FLAGS} \
 && cmake --build build/release -j "${JOBS:-$(nproc)}" \
 && cmake --install build/release --strip
# The libraries' package names differ between releases, so ask dpkg which the programs need.
RUN mkdir debian && touch debian/control \
 && dpkg-shlibdeps -O /install/bin/* | sed 's/^shlibs:Depends=//' >/install/depends

FROM ${BASE}
COPY --from=build /install/depends /tmp/
RUN apt-get update \
 && apt-get satisfy -y --no-install-recommends "$(cat /tmp/depends)" ca-certificates \
 && apt-get clean && rm -rf /var/lib/apt/lists/* /tmp/depends \
 && groupadd --gid 10001 shardkeep \
 && useradd --uid 10001 --gid 10001 --home-dir /data --no-create-home shardkeep \
 && install -d -o 10001 -g 10001 /data
COPY --from=build /install/bin/ /usr/local/bin/

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /data
VOLUME /data
# The server's port, and that of `shardkeep web`.
EXPOSE 7070 7080
ENV SHARDKEEP_DATA_DIR=/data SHARDKEEP_LISTEN=0.0.0.0:7070 SHARDKEEP_SERVER=127.0.0.1:7070
# The check has no token, and exit code 6 is the server's refusal.
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s \
  CMD ["sh", "-c", "shardkeep ping --timeout=5s || [ $? = 6 ]"]
ENTRYPOINT ["shardkeep-server"]
