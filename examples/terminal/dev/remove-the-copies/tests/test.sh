#!/bin/bash
(
  set -ex
  cd /app/photos
  [ "$(find . -type f | LC_ALL=C sort)" = $'./cat.jpg\n./new/beach.jpg\n./trip/beach (1).jpg' ]
  [ "$(cat cat.jpg new/beach.jpg "trip/beach (1).jpg")" = $'purr\nwaves\nsand' ]
)
echo $(($? == 0)) > /logs/verifier/reward.txt
