# From the top of the repository: docker build -f docker/Dockerfile -t replayer .
FROM python:3.12-slim AS build
COPY pyproject.toml README.md LICENSE /source/
COPY replayer /source/replayer
COPY scenarios /source/scenarios
RUN python -m venv /opt/replayer && /opt/replayer/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/replayer /opt/replayer
RUN useradd --create-home --uid 10001 replayer
USER 10001
WORKDIR /home/replayer
ENTRYPOINT ["/opt/replayer/bin/replayer"]
CMD ["capacity", "quickstart"]
