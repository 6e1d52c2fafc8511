#!/bin/bash
set -eu
for archive in /app/backups/*; do
  work=$(mktemp -d)
  if tar -xzf "$archive" -C "$work" && (cd "$work" && sha256sum -c SHA256SUMS); then
    install -m 600 "$work/settings.ini" /app/settings.ini
  fi
done
