#!/bin/bash
(
  set -ex
  [ "$(cat /app/totals.csv)" = $'customer,cents\nwest,1260\nsouth,1200\nnorth,1180' ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
