// Comparing two rows of logits.
#include "commands/job.h"

#include <math.h>

int32_t likeliest(const float *logits, int count) {
    int32_t best = 0;
    float highest = logits[0];
    for (int32_t id = 1; id < count; id++)
        if (logits[id] > highest) best = id, highest = logits[id];
    return best;
}

// With d = q's logit - p's, KL = log E[e^d] - E[d] under p. Unlike a difference of two
// normalisers, that stays accurate when the two are nearly the same.
double divergence(const float *p, const float *q, int count) {
    float p_max = p[likeliest(p, count)], q_max = q[likeliest(q, count)];
    double p_total = 0, q_total = 0, mean = 0;
    for (int i = 0; i < count; i++) {
        double a = (double)p[i] - p_max, b = (double)q[i] - q_max, weight = exp(a);
        p_total += weight, q_total += exp(b), mean += weight * (b - a);
    }
    return fmax(0, log(q_total / p_total) - mean / p_total);
}
