goal: A stored campaign
tasks:
  - id: scale
    foreach: batch.json
    run: echo {item.name} $(cat factor) | tee -a ledger
    inputs: [factor]
  - id: publish
    run: echo published | tee -a ledger
    approval: true
    executor: local
    resources: {cpus: 2, time: 1h}
