from lensq.cli.main import app

app(prog_name="lensq")
