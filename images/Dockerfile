# The same lock, built the ordinary way: for reading, and for steps that a spec cannot express.
#
#   vllm-images context cu128 context/     # this file, and the locked debs and wheels
#   docker build -t my-vllm context/       # needs BuildKit, and no network once BASE is there

ARG BASE=debian:trixie-slim
FROM ${BASE}

RUN --mount=type=bind,source=debs,target=/debs \
    DEBIAN_FRONTEND=noninteractive \
    apt-get install --yes --no-install-recommends --allow-downgrades /debs/*.deb

# Debian's pip has no metadata here, so that the installed packages are exactly those of the lock.
RUN --mount=type=bind,source=uv,target=/usr/local/bin/uv \
    uv venv --no-cache --python /usr/bin/python3 /opt/venv \
    && python3 -m zipfile -e /usr/share/python-wheels/pip-*.whl /opt/venv/debian-pip \
    && rm -r /opt/venv/debian-pip/*.dist-info \
    && echo /opt/venv/debian-pip > "$(echo /opt/venv/lib/*/site-packages)/debian-pip.pth" \
    && printf '#!/bin/sh\nexec /opt/venv/bin/python -m pip "$@"\n' > /opt/venv/bin/pip \
    && chmod 755 /opt/venv/bin/pip \
    && ln -s pip /opt/venv/bin/pip3

# The cache is on another file system, so files are copied out of it and not linked.
RUN --mount=type=bind,source=uv,target=/usr/local/bin/uv \
    --mount=type=bind,source=requirements.txt,target=/requirements.txt \
    --mount=type=bind,source=wheels,target=/wheels \
    --mount=type=cache,id=vllm-images-uv,target=/uv-cache \
    uv pip install --python /opt/venv --cache-dir /uv-cache --link-mode copy \
        --no-index --find-links /wheels --no-deps --require-hashes --compile-bytecode \
        --requirements /requirements.txt

COPY rootfs/ /
RUN /opt/venv/bin/python -m compileall -q /opt/vllm-images

ENTRYPOINT ["/opt/vllm-images/bin/entrypoint"]

# `vllm-images context` appends the target's ENV and LABEL lines, from images/env.toml and the lock.
