FROM debian:bookworm-slim
WORKDIR /app
COPY setup.sh /setup.sh
RUN bash /setup.sh && rm /setup.sh
