set -eu
printf 'cents,item\r\n250,tea\r\n1200,pot\r\n90,cup\r\n' > prices.csv
printf '%s\r\n' customer,item,count,state north,tea,4,paid south,pot,1,paid north,cup,2,paid \
  south,pot,3,cancelled west,cup,14,paid > orders.csv
