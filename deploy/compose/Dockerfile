# The service's neighbours, from the Debian packages and the OHIF release that the tests run.
FROM debian:bookworm-slim AS orthanc
RUN apt-get update && apt-get install --yes --no-install-recommends orthanc orthanc-dicomweb \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner orthanc --group orthanc --mode 700 /orthanc
COPY --chown=orthanc orthanc.json /etc/orthanc.json
USER orthanc
# Given no password, it gets one that nobody knows.
CMD ["sh", "-c", "ORTHANC_PASSWORD=${ORTHANC_PASSWORD:-$(head -c 24 /dev/urandom | base64)} exec /usr/sbin/Orthanc /etc/orthanc.json"]

FROM node:20-bookworm-slim AS ohif-release
WORKDIR /ohif
# Its own app-config.js points at a public server.
RUN npm pack --ignore-scripts @ohif/app@3.13.2 \
    && echo "5997719a9986eeba85816f5924b71b82bdd70ad2e2d4a0cd3e831a798e4f3deea3e06e1f8c48e393271933a0ba664d85f3b04ac457e9abe8dde715d907d13c10  ohif-app-3.13.2.tgz" | sha512sum --check \
    && tar --extract --file ohif-app-3.13.2.tgz --exclude '*.map' --exclude '*app-config.js' --no-same-owner package/dist

FROM debian:bookworm-slim AS ohif
RUN apt-get update && apt-get install --yes --no-install-recommends nginx && rm -rf /var/lib/apt/lists/*
COPY --from=ohif-release /ohif/package/dist /srv/ohif
COPY --chown=www-data app-config.js nginx.conf /etc/ohif/
USER www-data
CMD ["nginx", "-e", "stderr", "-c", "/etc/ohif/nginx.conf"]
