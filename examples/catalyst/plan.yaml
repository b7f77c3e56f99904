goal: Find the best catalyst in the synthetic measurements, and check it in a reactor model
tasks:
  - id: analyse
    description: Fit the Arrhenius law to each catalyst
    run: python3 steps.py analyse
    check: python3 -m json.tool out/analysis.json
  - id: simulate
    description: Simulate the best catalyst in a reactor
    run: python3 steps.py simulate
    timeout: 10m
    retries: 1
  - id: validate
    description: Check the simulation against the exact solution
    run: python3 steps.py validate
  - id: report
    description: Write the report
    run: python3 steps.py report
    check: test -s out/report.md
