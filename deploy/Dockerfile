# Two images, `client` and `coordinator`, which share the layer that holds torch.

# Any image with Python 3.14 or newer and its venv module.
ARG BASE_IMAGE=python:3.14-slim

# A separate stage, so that only a dependency change invalidates the cached install.
FROM ${BASE_IMAGE} AS requirements
COPY pyproject.toml /
RUN python3 -c "import tomllib; print(*tomllib.load(open('/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    | grep -Ev '^(grpcio-health-checking|httpx|prometheus-client|starlette|tomlkit|uvicorn)\b' > /client.txt

FROM ${BASE_IMAGE} AS libraries
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG PIP_INDEX_URL
ENV PATH=/opt/fedwarden/bin:$PATH \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_FIND_LINKS=/wheels
COPY deploy/wheels /wheels
COPY --from=requirements /client.txt /
# Local wheels disable the indexes. Torch is installed first, or PyPI would supply its CUDA build.
RUN python3 -m venv /opt/fedwarden \
 && if ls /wheels/*.whl >/dev/null 2>&1; then pip config --site set global.no-index true; fi \
 && pip install --no-deps --index-url "$TORCH_INDEX" "$(grep -E '^torch\b' /client.txt)" \
 && pip install -r /client.txt \
 && cd /opt/fedwarden/lib/python3*/site-packages \
 && rm -rf torch/include torch/test torch/bin/test_* \
 && mkdir /tools && mv pip pip-* /tools && rm /opt/fedwarden/bin/pip*

FROM libraries AS packages
ARG PIP_INDEX_URL
# Not the whole context, which would copy the wheels again after each code change.
COPY pyproject.toml README.md LICENSE /source/
COPY proto /source/proto
COPY common /source/common
COPY client /source/client
COPY server /source/server
COPY lab /source/lab
# /coordinator gets Fedwarden and the libraries excluded above. Attack code goes into no image.
RUN cp -a /tools/* /opt/fedwarden/lib/python3*/site-packages \
 && python -m pip install --prefix /coordinator --no-warn-script-location /source \
 && cd /coordinator && rm -r lib/python3*/site-packages/fedwarden_lab && mkdir /client \
 && cp -a --parents bin/fedwarden lib/python3*/site-packages/fedwarden* /client \
 && rm -r /client/lib/python3*/site-packages/fedwarden_server

FROM ${BASE_IMAGE} AS runtime
COPY --from=libraries /opt/fedwarden /opt/fedwarden
# A new volume inherits the owner and mode of the directory that it is mounted on.
RUN echo 'fedwarden:x:10001:10001::/state:/usr/sbin/nologin' >> /etc/passwd \
 && echo 'fedwarden:x:10001:' >> /etc/group \
 && install -d -o 10001 -g 10001 -m 700 /state /inbox
# Data that is too large for memory is unpacked in TMPDIR, which must therefore be on disk.
ENV PATH=/opt/fedwarden/bin:$PATH FEDWARDEN_DIR=/state TMPDIR=/state PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /state
ENTRYPOINT ["fedwarden"]

FROM runtime AS client
COPY --from=packages /client /opt/fedwarden
CMD ["train"]

FROM runtime AS coordinator
COPY --from=packages /coordinator /opt/fedwarden
COPY deploy/provision.py /opt/fedwarden/provision.py
# Mount points for the `setup` service, so that it can fill new volumes without being root.
USER 0
RUN install -d -o 10001 -g 10001 -m 700 $(seq -f /inboxes/c%02g 999)
USER 10001:10001
EXPOSE 7400 7401
CMD ["serve"]
