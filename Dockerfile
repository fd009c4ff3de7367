# docker build --tag onceward --build-arg EXTRAS=otel,stripe .
#
# To add your own plugins, build this in your package's folder:
#   FROM onceward
#   COPY --chown=10001 . /app/plugin
#   RUN pip install /app/plugin
#
# The official builds are profile-guided. 3.14 ran the sidecar slower than 3.13 and took more memory.
ARG BASE=python:3.13-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=""
WORKDIR /src
COPY constraints.txt pyproject.toml README.md LICENSE ./
COPY sidecar sidecar
COPY handlers handlers
# Without --system-site-packages, Python would ignore the user's site, where plugins go.
RUN python -m venv --system-site-packages /opt/onceward \
 && /opt/onceward/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
LABEL org.opencontainers.image.title="Onceward" org.opencontainers.image.licenses="Apache-2.0"
# The base has no bytecode, and on a read-only root every start would compile the library again.
RUN python -m compileall -q -x '/(tests?|site-packages)/' \
      "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
 && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp onceward \
 && install -d -o 10001 -g 10001 /app
COPY --from=build /opt/onceward /opt/onceward
# pip puts plugins under /app, so they need no root and cannot replace a pinned package.
ENV PATH=/opt/onceward/bin:$PATH \
    PYTHONUSERBASE=/app/.local \
    PYTHONUNBUFFERED=1 \
    PIP_USER=1 \
    PIP_NO_CACHE_DIR=1
USER 10001:10001
WORKDIR /app
EXPOSE 8473
# No shell, so that SIGTERM reaches the sidecar.
ENTRYPOINT ["onceward"]
CMD ["run"]
