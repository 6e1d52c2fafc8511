set -eu
cat > backup.sh <<'END'
#!/bin/bash
for file in $(find $1 -name *.txt); do
  cp $file $2/$(basename $file)
done
END
chmod +x backup.sh
