#!/bin/bash
set -eu
cat > /app/backup.sh <<'END'
#!/bin/bash
mkdir -p "$2" && target=$(realpath "$2") && cd "$1" &&
  find . -type f -name '*.txt' -exec cp --parents -t "$target" {} +
END
