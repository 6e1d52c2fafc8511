set -eu
mkdir logs
line() { echo "10.0.0.$1 GET $2 $3 $4"; }
{ line 1 /cart?id=1 500 31; line 2 /home 200 503; line 3 /pay 502 12; line 3 /home 200 500; } > logs/access.log
{ line 4 /cart?id=2 503 18; line 5 /search 504 40; line 6 /home 404 501; line 2 /pay 500 77; } > logs/access.log.1
{ line 7 /cart 500 22; line 8 /search?q=a 500 9; line 9 /pay 599 64; } | gzip > logs/access.log.2.gz
