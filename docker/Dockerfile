# From the top of the repository: docker build -f docker/Dockerfile -t replayer:local .

# The full image has a compiler, for our inner loop and for a library with no wheel for this processor.
FROM python:3.12.12-bookworm AS libraries
COPY pyproject.toml /source/
RUN python -m venv /opt/replayer \
    && python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        </source/pyproject.toml >/source/requirements.txt \
    && /opt/replayer/bin/pip install --no-cache-dir -r /source/requirements.txt \
    && find /opt/replayer/lib/*/site-packages/pandas /opt/replayer/lib/*/site-packages/scipy \
        -type d -name tests -prune -exec rm -r {} +
# KubeRay's probes and job submitter talk to Ray's dashboard and agent, which only ray[default] has.
ARG RAY_VERSION=
RUN if [ -n "$RAY_VERSION" ]; then /opt/replayer/bin/pip install --no-cache-dir "ray[default,client]==$RAY_VERSION"; fi

FROM python:3.12.12-bookworm AS wheel
COPY pyproject.toml hatch_build.py README.md LICENSE /source/
COPY replayer /source/replayer
COPY scenarios /source/scenarios
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM python:3.12.12-slim-bookworm
COPY --from=libraries /opt/replayer /opt/replayer
# KubeRay calls ray and python by name. The hub's cache is in /tmp, which any --user can write.
ENV PATH=/opt/replayer/bin:$PATH HF_HOME=/tmp/huggingface RAY_USAGE_STATS_ENABLED=0
# A new Docker volume takes the owner of the folder that it covers.
RUN groupadd --gid 10001 replayer \
    && useradd --no-log-init --uid 10001 --gid 10001 replayer \
    && install -d -m 755 -o 10001 -g 10001 /home/replayer /home/replayer/results
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl && pip check
# A number, since Kubernetes cannot tell from a name that it is not root.
USER 10001:10001
WORKDIR /home/replayer
ENTRYPOINT ["replayer"]
CMD ["capacity", "quickstart"]
