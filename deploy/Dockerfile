# From the checkout's root: docker build --file deploy/Dockerfile --tag lymph-dicom .
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends npm
ARG EXTRAS=cluster,morphometry
WORKDIR /source
COPY . .
RUN python -m venv /opt/lymph-dicom \
    && /opt/lymph-dicom/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]" \
    && /opt/lymph-dicom/bin/lymph-dicom install-viewer --viewer-dir /opt/lymph-dicom/viewer

FROM python:3.11-slim-bookworm
# `db backup` needs a pg_dump as new as the server. This one is version 15.
RUN apt-get update && apt-get install --yes --no-install-recommends postgresql-client \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /tmp --shell /usr/sbin/nologin lymph-dicom \
    && install --directory --owner 10001 --group 10001 --mode 700 /data
COPY --from=build /opt/lymph-dicom /opt/lymph-dicom
ENV PATH=/opt/lymph-dicom/bin:$PATH \
    LYMPH_DICOM_DATA_DIR=/data \
    LYMPH_DICOM_VIEWER_DIR=/opt/lymph-dicom/viewer
USER 10001:10001
VOLUME /data
# Both ports stay on the container's loopback until a configuration says who may call.
EXPOSE 11112 8112
HEALTHCHECK --start-period=60s CMD ["lymph-dicom", "health"]
ENTRYPOINT ["lymph-dicom"]
CMD ["serve"]
