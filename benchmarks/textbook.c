/* Textbook NLMS and RLS (Haykin, Adaptive Filter Theory), compiled once for each SCALAR type.
   `input` starts with tap_count - 1 zeros. In RLS, P is the P correlation matrix and `forgetting` is lambda. */

#include <complex.h>

#define CONJ(z) _Generic((z), float complex: conjf(z), double complex: conj(z), default: (z))
#define ABS_SQUARED(z) ((REAL)((z) * CONJ(z)))

void nlms(const SCALAR *restrict input, const SCALAR *restrict desired, SCALAR *restrict weights,
          SCALAR *restrict errors, long sample_count, long tap_count, double mu, double eps) {
    REAL energy = 0;
    for (long n = 0; n < sample_count; n++, input++) {
        SCALAR output = 0;
        for (long k = 0; k < tap_count; k++) output += weights[k] * input[k];
        energy += ABS_SQUARED(input[tap_count - 1]);
        errors[n] = desired[n] - output;
        SCALAR gain = errors[n] * ((REAL)mu / ((REAL)eps + energy));
        for (long k = 0; k < tap_count; k++) weights[k] += gain * CONJ(input[k]);
        energy -= ABS_SQUARED(input[0]);
    }
}

void rls(const SCALAR *restrict input, const SCALAR *restrict desired, SCALAR *restrict weights,
         SCALAR *restrict errors, long sample_count, long tap_count, double forgetting, double delta) {
    SCALAR P[tap_count][tap_count], Px[tap_count];
    REAL inverse_forgetting = 1 / forgetting;
    for (long i = 0; i < tap_count; i++)
        for (long j = 0; j < tap_count; j++) P[i][j] = i == j ? 1 / delta : 0;
    for (long n = 0; n < sample_count; n++, input++) {
        SCALAR output = 0;
        REAL denominator = forgetting;
        for (long i = 0; i < tap_count; i++) {
            SCALAR sum = 0;
            for (long j = 0; j < tap_count; j++) sum += P[i][j] * CONJ(input[j]);
            Px[i] = sum;
            denominator += (REAL)(sum * input[i]);
            output += weights[i] * input[i];
        }
        errors[n] = desired[n] - output;
        for (long i = 0; i < tap_count; i++) {
            SCALAR gain = Px[i] / denominator;
            weights[i] += gain * errors[n];
            for (long j = 0; j < tap_count; j++) P[i][j] = (P[i][j] - gain * CONJ(Px[j])) * inverse_forgetting;
        }
    }
}
