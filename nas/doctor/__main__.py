import argparse
import sys

from nas.doctor.report import print_report

parser = argparse.ArgumentParser("python -m nas.doctor", description="Check this machine, its GPU above all.")
parser.add_argument("--format", choices=["table", "json"], default="table")
sys.exit(print_report(parser.parse_args().format == "json"))
