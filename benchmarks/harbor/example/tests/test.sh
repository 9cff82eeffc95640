#!/bin/bash
answer=$(python3 -c 'from urllib.request import urlopen; print(urlopen("http://127.0.0.1:18765/20/22").read().decode())')
if [ "$answer" = 42 ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
