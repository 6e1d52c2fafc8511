#!/bin/bash
(
  set -ex
  grep -q 'Locked by process' /app/worker.sh
  . /app/worker.conf
  echo ping > /tmp/check
  mv /tmp/check "$QUEUE/check.job"
  for _ in $(seq 50); do [ -s "$QUEUE/check.done" ] || sleep 0.1; done
  [ "$(cat "$QUEUE/check.done")" = PING ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
