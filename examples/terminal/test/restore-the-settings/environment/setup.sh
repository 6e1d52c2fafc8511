set -eu
mkdir backups work
for day in 03 09 17; do
  echo "port = 80$day" > work/settings.ini
  (cd work && sha256sum settings.ini > SHA256SUMS)
  if [ $day = 17 ]; then echo "port = 0" > work/settings.ini; fi
  tar -czf backups/2024-05-$day.tar.gz -C work .
done
echo "not an archive" > backups/2024-05-21.tar.gz
rm -r work
touch settings.ini
