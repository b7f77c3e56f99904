goal: A stored agent
tasks:
  - {id: answer, run: echo 42}
  - {id: think, description: Think it over}
