# From the repository's root: docker build -f docker/Dockerfile -t adktrace:0.1.0 .
FROM python:3.15-slim AS build
# For `adktrace server`, pass --build-arg "EXTRAS=[clickhouse]".
ARG EXTRAS=""
COPY . /source
RUN python -m venv --without-pip /opt/adktrace \
    && python -m pip --python /opt/adktrace/bin/python install --no-cache-dir "/source$EXTRAS"

FROM python:3.15-slim
# The base image has no bytecode, and a read-only container would compile the standard library at every start.
RUN python -m compileall -q -x site-packages /usr/local/lib/python3.15 \
    && useradd --uid 10001 --user-group --no-create-home adktrace \
    && install -d -o 10001 -g 10001 -m 700 /data
COPY --from=build /opt/adktrace /opt/adktrace

# On these addresses the sidecar starts only with a token, such as ADKTRACE_TOKEN, or with ADKTRACE_NO_AUTH.
# The data lies one level down, because the root of a mounted volume may belong to another user.
ENV PATH=/opt/adktrace/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    ADKTRACE_GRPC=0.0.0.0:4317 \
    ADKTRACE_HTTP=0.0.0.0:4318 \
    ADKTRACE_DATA=/data/sidecar
USER 10001:10001
VOLUME /data
EXPOSE 4317 4318
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 4318); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["adktrace"]
CMD ["sidecar"]
