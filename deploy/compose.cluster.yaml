# Adds PostgreSQL, Redis and workers, on a network of their own with no way out:
# docker compose -f compose.yaml -f compose.cluster.yaml up --build --detach --scale worker=2
x-cluster: &cluster
  LYMPH_DICOM_DATABASE_URL: postgresql://lymph@postgres/lymph
  LYMPH_DICOM_BROKER_URL: redis://redis:6379/0
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in deploy/.env}

services:
  lymph-dicom:
    environment: *cluster
    networks:
      cluster: {}
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_started }

  worker:
    build: { context: .., dockerfile: deploy/Dockerfile }
    command: [worker]
    environment:
      <<: *cluster
      LYMPH_DICOM_CONFIG: /etc/lymph-dicom.toml
      TZ: ${TZ:-UTC}
    volumes:
      - data:/data
      - ./compose/lymph-dicom.toml:/etc/lymph-dicom.toml:ro
    networks: [cluster]
    depends_on:
      lymph-dicom: { condition: service_healthy }  # it creates the schema
    healthcheck: { disable: true }
    stop_grace_period: 90s
    restart: unless-stopped
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  postgres:
    image: postgres:15-bookworm
    environment:
      POSTGRES_USER: lymph
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in deploy/.env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [cluster]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=lymph]
      interval: 5s
      retries: 24
    restart: unless-stopped

  # It carries only calls to work, and no patient data, so it saves nothing.
  redis:
    image: redis:7.0-bookworm
    command: [redis-server, --save, ""]
    networks: [cluster]
    restart: unless-stopped

networks:
  cluster:
    internal: true

volumes:
  postgres:
