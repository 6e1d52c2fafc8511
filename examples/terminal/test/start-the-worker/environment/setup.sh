set -eu
cat > worker.sh <<'END'
#!/bin/bash
. /app/worker.conf
[ -e /app/worker.lock ] && { echo "Locked by process $(cat /app/worker.lock)." >&2; exit 1; }
cd "$QUEUE" || exit 1
while sleep 0.1; do
  for job in *.job; do
    [ -f "$job" ] && tr a-z A-Z < "$job" > "${job%.job}.done" && rm "$job"
  done
done
END
chmod +x worker.sh
mkdir queue
echo QUEUE=/app/qeueu > worker.conf
echo 99999 > worker.lock
