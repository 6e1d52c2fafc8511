#!/bin/bash
set -eu
cd /app
echo customer,cents > totals.csv
awk -F, '{ sub(/\r/, "") } FNR == 1 { next } NR == FNR { price[$2] = $1; next }
  $4 != "cancelled" { sum[$1] += price[$2] * $3 } END { for (c in sum) print c "," sum[c] }' \
  prices.csv orders.csv | sort -t, -k2,2nr >> totals.csv
