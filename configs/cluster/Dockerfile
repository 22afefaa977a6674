# From the checkout:  docker build -f configs/cluster/Dockerfile -t finetune:0.1.0 .
# The toolkit's major version is that of the LibTorch which scripts/setup installs.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# The program loads LibTorch from the cache, so every user must be able to read the cache.
COPY . /opt/finetune/source
RUN FINETUNE_CACHE=/opt/finetune/cache PIP_NO_CACHE_DIR=1 CCACHE_DISABLE=1 /opt/finetune/source/scripts/setup \
    && ln -s /opt/finetune/source/build/bin/finetune /usr/local/bin/finetune \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --user-group --uid 10001 finetune

# The base image's LD_LIBRARY_PATH would put the toolkit's libraries before those that LibTorch comes with.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
USER 10001:10001
WORKDIR /home/finetune
ENTRYPOINT ["finetune"]
