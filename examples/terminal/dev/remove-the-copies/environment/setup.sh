set -eu
mkdir -p photos/trip photos/new
put() { echo "$2" > "photos/$1"; touch -d "$3" "photos/$1"; }
put beach.jpg sand 2021-06-01
put "trip/beach (1).jpg" sand 2019-06-01
put new/beach.jpg waves 2022-01-01
put cat.jpg purr 2018-03-01
put new/a.jpg purr 2020-03-01
put trip/z.jpg purr 2023-03-01
