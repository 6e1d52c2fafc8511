#!/bin/bash
set -eu
declare -A seen
while read -r _ file; do
  sum=$(sha256sum < "$file")
  if [ -n "${seen[$sum]-}" ]; then rm "$file"; else seen[$sum]=1; fi
done < <(find /app/photos -type f -printf '%T@ %p\n' | sort -n)
