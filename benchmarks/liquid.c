/* liquid-dsp's complex equalisers, with the arguments of textbook.c. Its LMS is normalised. */

#include <complex.h>
#include <liquid/liquid.h>
#include <string.h>

/* liquid.h applies one function's deprecation attribute to the entire type. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#define RUN_EQUALIZER(type, bandwidth)                             \
    memset(weights, 0, tap_count * sizeof *weights);               \
    type filter = type##_create(weights, tap_count);               \
    type##_set_bw(filter, bandwidth);                              \
    for (long n = 0; n < sample_count; n++) {                      \
        float complex output;                                      \
        type##_push(filter, input[n + tap_count - 1]);             \
        type##_execute(filter, &output);                           \
        type##_step(filter, desired[n], output);                   \
        errors[n] = desired[n] - output;                           \
    }                                                              \
    type##_destroy(filter);

void nlms(const float complex *input, const float complex *desired, float complex *weights, float complex *errors,
          long sample_count, long tap_count, double mu, double eps) {
    RUN_EQUALIZER(eqlms_cccf, mu)
}

void rls(const float complex *input, const float complex *desired, float complex *weights, float complex *errors,
         long sample_count, long tap_count, double forgetting, double delta) {
    RUN_EQUALIZER(eqrls_cccf, forgetting)
}
