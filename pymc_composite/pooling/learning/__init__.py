"""Learn a pool's weights from labelled cases, explain its verdicts, and estimate a prevalence."""
