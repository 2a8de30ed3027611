# For trying memwal. The keys are no secret, so every port is published on 127.0.0.1 only.
name: memwal

services:
  memwal:
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [serve, --config=/etc/memwal/memwal.toml]
    configs:
      - {source: memwal, target: /etc/memwal/memwal.toml}
    environment:
      MEMWAL_DATA: s3://memwal/tables
      MEMWAL_TOKEN: ${MEMWAL_TOKEN:-memwal-trial-token}
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_ALLOW_HTTP: "true"
      AWS_REGION: us-east-1
      AWS_ACCESS_KEY_ID: memwal
      AWS_SECRET_ACCESS_KEY: memwal-secret
      AWS_EC2_METADATA_DISABLED: "true"
    ports: ["127.0.0.1:8470:8470"]
    depends_on:
      bucket: {condition: service_completed_successfully}
      kafka: {condition: service_started}
    restart: on-failure
    stop_grace_period: 40s

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]

  s3:
    image: &seaweedfs chrislusf/seaweedfs:4.18
    command:
      - server
      - -ip=s3
      - -ip.bind=0.0.0.0
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -s3
      - -s3.config=/etc/s3.json
    configs:
      - {source: s3, target: /etc/s3.json}
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 60
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  bucket:
    image: *seaweedfs
    entrypoint: [sh, -c, "echo s3.bucket.create -name memwal | weed shell -master=s3:9333"]
    depends_on:
      s3: {condition: service_healthy}

configs:
  memwal:
    content: |
      [tables.orders]
      key = ["id"]

      [[kafka]]
      brokers = "kafka:19092"
      topic = "orders"
  s3:
    content: |
      {"identities": [{
        "name": "memwal",
        "credentials": [{"accessKey": "memwal", "secretKey": "memwal-secret"}],
        "actions": ["Read", "Write", "List"]
      }]}

volumes:
  kafka:
  s3:
