#!/bin/bash
(
  set -ex
  [ "$(cat /app/settings.ini)" = "port = 8009" ]
  [ "$(stat -c %a /app/settings.ini)" = 600 ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
