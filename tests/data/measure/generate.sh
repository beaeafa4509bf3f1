#!/bin/sh
# text.txt is the tiny model's own writing, so that the model finds it familiar. Run from the repository root.
for seed in $(seq 24); do
    build/ggkit run tests/data/models/gqa-q4_0.gguf KING -n 200 --temp 0.9 --seed "$seed" -t 1 2>/dev/null
done >tests/data/measure/text.txt
