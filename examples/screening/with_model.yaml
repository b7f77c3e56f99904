# The model reads each round's results, and adds the next round itself.
goal: Find the binding energy that evolves hydrogen fastest, to within 0.02 eV
tasks:
  - id: simulate
    foreach: [-0.4, -0.2, 0.0, 0.2, 0.4]
    run: python simulate.py {item}
    inputs: [simulate.py]
  - id: steer
    description: >
      Read the latest sweep's results, and store the best binding energy so far as the finding
      `best`. Unless the candidates were under 0.02 eV apart, add a sweep that runs
      `python simulate.py {item}` for five closer ones around it, with simulate.py as its input,
      and then a task with this same description.
  - id: report
    description: State the best binding energy and its rate.
