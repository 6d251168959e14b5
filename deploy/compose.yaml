# A server that asks for tokens, and its gateway on http://127.0.0.1:7080. In this folder:
#
#   docker compose run --rm shardkeep token operator admin '*'    # prints the token
#   docker compose up --detach
#
# The ports are published on loopback. Add TLS before opening 7070 or 7080 to other hosts.
name: shardkeep
services:
  shardkeep:
    build: ..
    restart: unless-stopped
    environment:
      SHARDKEEP_TOKEN_FILE: /data/tokens
      SHARDKEEP_METRICS_LISTEN: 0.0.0.0:9070
      SHARDKEEP_LOG_JSON: "true"
      # These come from your shell or from .env, if they are set there. With an object store, the
      # volume holds only the tokens, the catalog and a cache.
      SHARDKEEP_OBJECT_STORE:
      SHARDKEEP_S3_ENDPOINT:
      AWS_REGION:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
    ports:
      - 127.0.0.1:7070:7070
      - 127.0.0.1:9070:9070
    volumes:
      - data:/data
    # Longer than --shutdown-seconds.
    stop_grace_period: 40s
    # Each rank has up to nine connections, and the server keeps a quarter of these for its files.
    ulimits:
      nofile: 524288
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  web:
    build: ..
    restart: unless-stopped
    entrypoint: [shardkeep, web]
    command: ["--listen=0.0.0.0:7080", "--allow-host=web"]
    # The image's health check reads this too.
    environment:
      SHARDKEEP_SERVER: shardkeep:7070
    ports:
      - 127.0.0.1:7080:7080
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  data:
