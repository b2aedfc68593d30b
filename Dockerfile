# Any Debian image whose python3 is 3.11 or later, and comes with its headers and venv.
ARG BASE=python:3.12-slim
FROM $BASE

# Triton compiles its launchers from C while the server starts.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# Slim images strip the standard library's bytecode. The server's user cannot write it, so would compile at every start.
RUN stdlib=$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))') \
    && python3 -m compileall -q -x '/(site-packages|tests?)/' "$stdlib" \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# cuda or cpu. A CUDA build of torch brings CUDA's libraries and Triton as wheels; only the driver comes from the host.
ARG VARIANT=cuda
ARG TORCH_VERSION=2.11.0
ARG TORCH_INDEX=
RUN install="pip install --no-cache-dir ${TORCH_INDEX:+--extra-index-url $TORCH_INDEX}"; \
    case "$VARIANT" in \
        cuda) $install "torch==$TORCH_VERSION" ;; \
        cpu) $install "torch==$TORCH_VERSION+cpu" || { \
            echo "pip could not install torch $TORCH_VERSION+cpu. Add --build-arg TORCH_INDEX=URL, with the CPU index" \
                "from PyTorch's installation page." >&2; exit 1; } ;; \
        *) echo "VARIANT is cuda or cpu, not $VARIANT." >&2; exit 1 ;; \
    esac

# torch is named again so that a conflict stops the build. Otherwise pip would replace it, with a CUDA build.
ARG EXTRAS="nixl events otel"
COPY pyproject.toml /src/
RUN python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
extras = [need for name in sys.argv[1:] for need in project["optional-dependencies"].get(name, [])]; \
print(*project["dependencies"], *extras, sep="\n")' \
        "$VARIANT" $EXTRAS < /src/pyproject.toml > /src/requirements.txt \
    && pip install --no-cache-dir -r /src/requirements.txt "torch==$TORCH_VERSION"

COPY . /src/
RUN pip install --no-cache-dir --no-deps /src && install -d -m 1777 /cache \
    && install -m 755 /src/deploy/health.py /usr/local/bin/monoserve-health

# Hugging Face, Triton, CUDA and the profiler all keep their files under HOME, so this one variable places them all.
ENV HOME=/cache
# getpass.getuser(), which torch calls, raises for a uid without a passwd entry unless the environment has a name.
ENV USER=monoserve
# Some Kubernetes hosts mount the driver here without telling ldconfig.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
VOLUME /cache
EXPOSE 8000

# The start period allows for a download. It ends at the first success.
HEALTHCHECK --start-period=1h --interval=10s --timeout=10s CMD ["monoserve-health"]
# No shell in between: it would not pass SIGTERM on.
ENTRYPOINT ["monoserve", "serve", "--host", "0.0.0.0"]
