# Written by `python3 deploy/make_compose.py --clients=5 --poisoners=1`. To change it, edit
# deploy/compose.template.yml and run that again. docs/deployment.md explains it.
name: fedwarden

x-confined: &confined
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: json-file, options: {max-size: 10m, max-file: "3"}}

x-build: &build
  context: .
  dockerfile: deploy/Dockerfile
  # Taken from the environment or .env. The Dockerfile has the defaults.
  args: [BASE_IMAGE, TORCH_INDEX, PIP_INDEX_URL]

x-client: &client
  <<: *confined
  image: ${COMPOSE_PROJECT_NAME}-client
  pull_policy: never
  command: [train, --token-file, /inbox/token, --data, /inbox/data.npz, --threads, "1"]
  networks: [federation]
  restart: on-failure:5
  depends_on:
    coordinator: {condition: service_healthy}
  healthcheck:
    # A client listens on no port. It is well while it is connected (01) to port 7400 (1CE8).
    test: [CMD, grep, -qs, ":1CE8 01 ", /proc/net/tcp, /proc/net/tcp6]
    interval: 5s
    start_period: 2m

services:
  setup:
    <<: *confined
    image: ${COMPOSE_PROJECT_NAME}-coordinator
    pull_policy: never
    network_mode: none
    environment: [FEDWARDEN_WEB_PORT]
    entrypoint: [python, /opt/fedwarden/provision.py]
    # Each --set goes into fedwarden.toml, which the coordinator reads when it starts.
    command:
      - --set=network.hosts=["coordinator"]
      - --set=web.listen=dashboard
      - --set=web.allow=["0.0.0.0/0"]
      - --set=web.hosts=["coordinator", "dashboard"]
      - --poisoner=c01
      - --client=c01
      - --client=c02
      - --client=c03
      - --client=c04
      - --client=c05
    volumes:
      - coordinator:/state
      - c01-inbox:/inboxes/c01
      - c02-inbox:/inboxes/c02
      - c03-inbox:/inboxes/c03
      - c04-inbox:/inboxes/c04
      - c05-inbox:/inboxes/c05

  coordinator:
    <<: *confined
    image: ${COMPOSE_PROJECT_NAME}-coordinator
    pull_policy: never
    build: {<<: *build, target: coordinator}
    command: [serve, --stay, --rounds, "${FEDWARDEN_ROUNDS:-20}"]
    environment: [FEDWARDEN_WEBHOOK]
    volumes: ["coordinator:/state"]
    networks:
      federation: {}
      # The dashboard binds to this name alone, on a network to which clients have no route.
      watch: {aliases: [dashboard]}
    ports:
      - 127.0.0.1:${FEDWARDEN_WEB_PORT:-7402}:7402
    restart: unless-stopped
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      test:
        - CMD
        - python
        - -Sc
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://dashboard:7402/healthz')
      interval: 5s
      start_period: 2m

  c01:
    <<: *client
    build: {<<: *build, target: client}
    volumes: ["c01:/state", "c01-inbox:/inbox:ro"]

  c02:
    <<: *client
    volumes: ["c02:/state", "c02-inbox:/inbox:ro"]

  c03:
    <<: *client
    volumes: ["c03:/state", "c03-inbox:/inbox:ro"]

  c04:
    <<: *client
    volumes: ["c04:/state", "c04-inbox:/inbox:ro"]

  c05:
    <<: *client
    volumes: ["c05:/state", "c05-inbox:/inbox:ro"]

  # `docker compose --profile monitoring up` adds these two.
  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    volumes: ["./deploy/monitoring/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    networks: [watch]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/healthy"]

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    environment:
      # Read-only and without an account, like the coordinator's own dashboard.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    volumes: ["./deploy/monitoring/grafana:/etc/grafana/provisioning:ro", "grafana:/var/lib/grafana"]
    networks: [watch]
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

networks:
  federation: {internal: true}
  watch: {}

volumes:
  coordinator:
  c01:
  c01-inbox:
  c02:
  c02-inbox:
  c03:
  c03-inbox:
  c04:
  c04-inbox:
  c05:
  c05-inbox:
  prometheus:
  grafana:
