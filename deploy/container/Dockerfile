# From the repository's root: docker build -f deploy/container/Dockerfile -t admission-proxy:0.3.0 .
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY admission admission
COPY shim shim
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/venv /opt/venv
# Nothing is written, unless --tokenizer names a hub model: then mount a writable /tmp.
ENV ADMIT_HOST=0.0.0.0 \
    ADMIT_PORT=18092 \
    HF_HOME=/tmp/huggingface \
    PYTHONDONTWRITEBYTECODE=1
USER 10001:10001
EXPOSE 18092
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["/opt/venv/bin/python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['ADMIT_PORT'])); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["/opt/venv/bin/admission-proxy"]
