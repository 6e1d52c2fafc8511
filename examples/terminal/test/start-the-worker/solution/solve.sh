#!/bin/bash
set -eu
rm /app/worker.lock
echo QUEUE=/app/queue > /app/worker.conf
nohup /app/worker.sh > /dev/null 2>&1 &
