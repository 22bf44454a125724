# docker build -t lifelong-recsys .
# torch's wheels bring their own CUDA libraries, so the host needs only an NVIDIA driver. Without
# one, the same image trains on CPUs.
FROM python:3.11-slim

# A C compiler builds the driver stub now, and Triton's launchers at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# The large wheels have a layer of their own, which a change to the source leaves alone.
RUN pip install --no-cache-dir 'torch==2.14.*' 'torchrec==1.9.*' 'fbgemm-gpu==1.9.*'
COPY . /src
RUN pip install --no-cache-dir /src && rm -rf /src

ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /data
CMD ["recsys", "--help"]
