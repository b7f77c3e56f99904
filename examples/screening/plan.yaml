# Three rounds, each closer around the best candidate so far. It needs no model.
goal: Find the binding energy that evolves hydrogen fastest
tasks:
  - id: propose-1
    run: python choose.py batch1.json 0.2
  - id: simulate-1
    foreach: batch1.json
    run: python simulate.py {item}
    inputs: [simulate.py]
  - id: propose-2
    run: python choose.py batch2.json 0.05 batch1.json
  - id: simulate-2
    foreach: batch2.json
    run: python simulate.py {item}
    inputs: [simulate.py]
  - id: propose-3
    run: python choose.py batch3.json 0.0125 batch1.json batch2.json
  - id: simulate-3
    foreach: batch3.json
    run: python simulate.py {item}
    inputs: [simulate.py]
  - id: winner
    run: python choose.py - 0 batch1.json batch2.json batch3.json
