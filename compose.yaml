# Redis and PostgreSQL for local use. Copy .env.example to .env, choose the passwords, then:
#   docker compose up --wait
name: batchmill

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: batchmill
      POSTGRES_DB: batchmill
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env; see .env.example}
    ports:
      - "127.0.0.1:${POSTGRES_PORT:-5432}:5432"
    volumes:
      - postgres:/var/lib/postgresql/data
    # Parallel queries over many results outgrow Docker's default of 64 MB.
    shm_size: 256mb
    healthcheck:
      # Over TCP, because the image's set-up runs a passing server on the Unix socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=batchmill]
      interval: 5s
      timeout: 3s
      retries: 12

  redis:
    image: redis:7
    restart: unless-stopped
    # No persistence: SQL is the record, and workers issue lost tickets again.
    command:
      - redis-server
      - --save
      - ""
      - --requirepass
      - ${REDIS_PASSWORD:?set it in .env; see .env.example}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env; see .env.example}
    ports:
      - "127.0.0.1:${REDIS_PORT:-6379}:6379"
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      timeout: 3s
      retries: 12

volumes:
  postgres:
