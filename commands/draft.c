// Drafting. Decoding is bound by reading the weights, and one pass can check several tokens for
// little more than the price of one. When the text is repeating something that came earlier, what
// followed then is a good guess for what follows now. Each token is still sampled from its own
// logits, which are the same bits in any batch, so guessing never changes the text.
#include "commands/reply.h"

// Shorter matches are wrong too often to pay. The search stops at REACH to keep each token's cost flat.
enum { MIN_MATCH = 3, MAX_MATCH = 16, REACH = 16384 };

int draft_tokens(int32_t *draft, int most, const int32_t *tokens, int count) {
    int best = 0, follows = 0;
    for (int end = count - 1; end > max_int(0, count - REACH) && best < MAX_MATCH; end--) {
        int length = 0;
        while (length < min_int(end, MAX_MATCH) && tokens[end - 1 - length] == tokens[count - 1 - length])
            length++;
        if (length > best) best = length, follows = end;
    }
    int n = best < MIN_MATCH
                ? 0
                : min_int(most, best - MIN_MATCH + 1); // the longer it has held, the further to trust it
    for (int i = 0; i < n; i++)
        draft[i] = follows + i < count ? tokens[follows + i] : draft[follows + i - count];
    return n;
}
