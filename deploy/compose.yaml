# A server that asks for tokens. In this folder:
#
#   docker compose run --rm shardkeep token operator admin '*'    # prints the token
#   docker compose up --detach
#
# The ports are published on loopback. Add TLS before opening 7070 to other hosts.
name: shardkeep
services:
  shardkeep:
    build: ..
    restart: unless-stopped
    environment:
      SHARDKEEP_TOKEN_FILE: /data/tokens
      SHARDKEEP_METRICS_LISTEN: 0.0.0.0:9070
      SHARDKEEP_LOG_JSON: "true"
    ports:
      - 127.0.0.1:7070:7070
      - 127.0.0.1:9070:9070
    volumes:
      - data:/data
    healthcheck:
      # The check has no token, and exit code 6 is the server's refusal.
      test: ["CMD-SHELL", "shardkeep ping --timeout=5s || [ $$? = 6 ]"]
    # Longer than --shutdown-seconds.
    stop_grace_period: 40s
    read_only: true
    cap_drop: [ALL]

volumes:
  data:
