#!/bin/bash
(
  set -ex
  [ "$(cat /app/failing.txt)" = $'/cart\n/pay' ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
