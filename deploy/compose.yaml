# Ray, MLflow, PostgreSQL and an object store on one machine. See docs/lab.md.
name: plait

x-image: &image
  image: plait:cpu
  build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
  init: true

x-s3: &s3
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run deploy/make-env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run deploy/make-env}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-node: &node
  <<: *s3
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run deploy/make-env}
  PLAIT_STORE: s3://plait/store
  PLAIT_HOME: /home/plait/.plait

x-worker: &worker
  <<: *image
  command: [ray, start, --block, "--address=head:6379", "--num-cpus=${WORKER_CPUS:-2}"]
  environment: *node
  shm_size: 2g
  stop_grace_period: 15m  # Its trainings save first. An idle worker stops at once.
  restart: unless-stopped
  depends_on:
    head: {condition: service_healthy}

services:
  # It runs jobs' drivers and no steps. Only drivers write to MLflow.
  head:
    <<: *image
    command: [ray, start, --block, --head, --port=6379, --num-cpus=0, --dashboard-host=0.0.0.0, --dashboard-port=8265]
    environment:
      <<: *node
      MLFLOW_TRACKING_URI: http://mlflow:5000
      PLAIT_DASHBOARD_URL: http://127.0.0.1:5000
      MLFLOW_TRACKING_USERNAME: plait
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?run deploy/make-env}
    ports: ["127.0.0.1:8265:8265"]
    shm_size: 2g
    restart: unless-stopped
    healthcheck:
      test: [CMD, ray, health-check, "--address=127.0.0.1:6379"]
      interval: 15s
      start_period: 60s
    depends_on:
      mlflow: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  worker:
    <<: *worker
    deploy:
      replicas: ${WORKERS:-2}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: plait:cuda
    build: {context: .., dockerfile: deploy/Dockerfile, target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  mlflow:
    <<: *image
    command: [mlflow, server, --app-name=basic-auth, --host=0.0.0.0, --port=5000, --workers=2, --artifacts-destination=/var/lib/mlflow/artifacts]
    working_dir: /var/lib/mlflow  # Its table of users is a SQLite file there.
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mlflow@postgres:5432/mlflow
      PGPASSWORD: ${POSTGRES_PASSWORD:?run deploy/make-env}
      MLFLOW_AUTH_ADMIN_USERNAME: plait
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?run deploy/make-env}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?run deploy/make-env}
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,127.0.0.1:5000,localhost:5000
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["mlflow:/var/lib/mlflow"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:5000/health"]
      interval: 10s
      start_period: 120s
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/make-env}
    volumes: ["postgres:/var/lib/postgresql"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=mlflow]
      interval: 5s
      start_period: 30s

  # SeaweedFS's inner services ask for no credentials, so they stay on the container's loopback.
  s3:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment: *s3
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, -q, -O, "-", "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s

  bucket:
    <<: *image
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('plait', exist_ok=True)"]
    environment: *s3
    depends_on:
      s3: {condition: service_healthy}

volumes:
  mlflow:
  postgres:
  s3:
