#!/bin/bash
(
  set -ex
  cd "$(mktemp -d)"
  mkdir -p "my notes/old ones" copy
  echo 1 > "my notes/a b.txt"
  echo 2 > "my notes/old ones/a b.txt"
  echo 3 > "my notes/c.md"
  touch decoy.txt
  /app/backup.sh "my notes" copy
  [ "$(cat "copy/a b.txt" "copy/old ones/a b.txt")" = $'1\n2' ]
  [ "$(find copy -type f | wc -l)" = 2 ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
