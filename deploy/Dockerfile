# The kvferry command. In the checkout: docker build --file deploy/Dockerfile --tag kvferry:0.1.0 .

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends \
        build-essential clang cmake libclang-dev libibverbs-dev libnl-3-dev libnl-route-3-dev \
        libprotobuf-dev pkg-config protobuf-compiler python3
WORKDIR /src
COPY . .
RUN cargo install --locked --path te-cli --root /out

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ibverbs-providers tini \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner=10001 --group=10001 /var/lib/kvferry
COPY --from=build /out/bin/kvferry /usr/local/bin/
# A master with no election keeps its roster in /var/lib/kvferry. Put that on a volume.
ENV XDG_STATE_HOME=/var/lib
USER 10001:10001
# The first process of a container ignores SIGTERM until it has a handler.
ENTRYPOINT ["tini", "--", "kvferry"]
CMD ["--help"]
