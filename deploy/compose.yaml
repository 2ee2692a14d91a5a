# The service, PostgreSQL and a Ray cluster on one machine. docs/deploy.md lists the variables.
name: aspect-nas

x-container: &container
  image: aspect-nas
  pull_policy: never
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  shm_size: 1gb # Ray's object store. The service needs one too, as a search's driver is a node.

x-ray: &ray
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a random secret}

x-worker: &worker
  <<: *container
  command: ray start --block --address=head:6379 --node-manager-port=6380 --object-store-memory=500000000
  environment: *ray
  volumes: ["checkpoints:/checkpoints", /cache]
  depends_on:
    head: {condition: service_healthy}
  healthcheck: # starting Python for it would disturb the timings
    test: [CMD, bash, -c, ": < /dev/tcp/$$HOSTNAME/6380"]
    interval: 10s
    start_period: 60s

services:
  service:
    <<: *container
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        TORCH_INDEX: ${TORCH_INDEX:-}
    command: nas serve --host=0.0.0.0 --port=8000 --data-dir=/data ${NAS_SERVE_OPTIONS:-}
    environment:
      <<: *ray
      NAS_TOKEN: ${NAS_TOKEN:?set it to a random secret of 16 characters or more}
      NAS_DB: postgresql://nas@postgres:5432/nas
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a random secret}
      NAS_RAY: head:6379
      NAS_RAY_WAIT: 2m
      NAS_CHECKPOINTS: /checkpoints
    ports: ["127.0.0.1:8000:8000"]
    networks: [default, database]
    volumes:
      - ${NAS_DATA:?set it to the absolute path of the corpora}:/data:ro
      - checkpoints:/checkpoints
      - cache:/cache
    depends_on:
      postgres: {condition: service_healthy}
      head: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 30s
      start_period: 60s
    stop_grace_period: 60s

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: nas
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a random secret}
    networks: [database]
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck: # over TCP, as the first start has a passing server on the socket
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=nas]
      interval: 10s
      start_period: 60s

  head:
    <<: *container
    command: >-
      ray start --block --head --port=6379 --include-dashboard=false
      --num-cpus=0 --num-gpus=0 --object-store-memory=100000000
    environment: *ray
    healthcheck:
      test: [CMD, bash, -c, ": < /dev/tcp/$$HOSTNAME/6379"]
      interval: 10s
      start_period: 60s

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

networks:
  database: {internal: true}

volumes:
  cache:
  checkpoints:
  database:
