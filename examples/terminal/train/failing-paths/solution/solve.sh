#!/bin/bash
set -eu
zcat -f /app/logs/* | awk '$4 ~ /^5/ { sub(/\?.*/, "", $3); n[$3]++ } END { for (p in n) if (n[p] >= 3) print p }' |
  sort > /app/failing.txt
